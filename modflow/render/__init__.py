"""Text and pictures. One layout of modules and repeats serves them all."""
