"""A run's folder outside its steps: what it records of itself, opening it again, and its model/."""
