"""Random faults in a job on several hosts, whose end must equal an uninterrupted run's bit for bit."""
