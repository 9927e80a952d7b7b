"""One package for each kind of device. Nothing outside asks what the device is."""
