"""Why is my model slow?"""
