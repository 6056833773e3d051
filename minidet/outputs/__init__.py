"""What `minidet run` leaves in its output folder."""
