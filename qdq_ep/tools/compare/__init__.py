"""Is each kernel right?"""
