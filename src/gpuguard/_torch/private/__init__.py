"""Every private name of torch's that gpuguard uses, by subject.

A name that torch has removed stops only the guards that import its file.
"""
