"""Training in silos: clients that hold many units of privacy, and clip each unit's gradient."""
