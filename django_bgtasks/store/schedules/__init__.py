"""Storing schedules, keeping them in line with the code, and firing them."""
