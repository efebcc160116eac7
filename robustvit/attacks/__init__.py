"""One attack a file. docs/adding-an-attack.md works through an example.

An attack only proposes images. The scheduler runs the model and decides what is a success, so a
faulty attack cannot report one that did not happen.
"""
