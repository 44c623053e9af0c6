"""The nodes: one file for each node or pair of nodes, and their shared inputs."""
