"""Reading and writing config.pbtxt files and model repositories."""
