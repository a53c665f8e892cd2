"""The parts of the stack on Docker: the engine, the network, the image and the compose files."""
