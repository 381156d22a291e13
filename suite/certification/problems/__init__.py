"""What is asked: a classifier's examples, VNN-LIB properties, and lists of instances."""
