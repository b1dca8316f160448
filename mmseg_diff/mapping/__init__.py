"""Planning the output files of each scene, and streaming its prediction into them."""
