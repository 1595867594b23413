"""`train`: a gradient loop that runs on the device."""
