"""Plans and profiles, as text and as pictures. Nothing in this package imports TensorFlow."""
