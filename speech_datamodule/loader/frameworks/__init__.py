"""What Fabric and Accelerate add to a plain loop. Neither library is imported until a user has done so."""
