"""The parts that the loop drives. None of them imports the trainer."""
