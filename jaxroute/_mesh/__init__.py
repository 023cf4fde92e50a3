"""All that the rest knows of meshes."""
