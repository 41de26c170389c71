"""What never bends: sliding limits, deny rules and the breaker."""
