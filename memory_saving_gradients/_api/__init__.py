"""One file for each public way in, and the hooks that they need."""
