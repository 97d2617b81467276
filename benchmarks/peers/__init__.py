"""The tools and baseline implementations that nearshot is compared with."""
