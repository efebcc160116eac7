"""The rules that decide whether an image counts as misclassified."""
