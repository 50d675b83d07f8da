"""Private: one package for each kind of device. Back ends never import each other."""
