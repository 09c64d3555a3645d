"""What a training run draws (`indexed plan`), and what each of its steps reads (`indexed trace`)."""
