"""Choose and check the images and models, and describe the run in its manifest."""
