"""The code that supports the steps and is not itself the command of a rule."""
