"""Which layer lost my accuracy?"""
