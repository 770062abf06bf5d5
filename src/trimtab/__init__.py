"""Call any model, know exactly what was sent, and run agents that survive a crash."""
