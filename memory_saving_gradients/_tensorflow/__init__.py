"""Every private member of TensorFlow and Keras that the library uses, by subject."""
