"""Where did my node run, and why?"""
