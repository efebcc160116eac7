"""The two ways in which `robustvit.attack` runs an attack."""
