"""Run one attack on a batch of images, and keep the device busy meanwhile."""
