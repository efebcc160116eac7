"""Find out how a model behaves before any figure depends on it."""
