"""`tilebridge port`: records a launch, imports its kernel with no launch guards, prints that, and checks the result."""
