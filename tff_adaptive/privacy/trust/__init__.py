"""Who is protected, who adds the noise, and against whom epsilon holds."""
