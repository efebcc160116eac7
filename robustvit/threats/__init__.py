"""What an attacker may change."""
