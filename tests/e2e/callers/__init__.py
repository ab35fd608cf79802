"""This is a package so that its shared fleet stops when a worker goes on to other tests."""
