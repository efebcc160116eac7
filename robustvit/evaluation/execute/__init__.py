"""Stream the images through the jobs, and store the outcomes."""
