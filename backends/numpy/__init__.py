"""The float64 reference: written from the definitions, sharing no trick with the others."""
