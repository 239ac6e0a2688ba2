"""The processes themselves: the template, the workers that it forks, and how they end."""
