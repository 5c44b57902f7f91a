"""diffusers models with packed weights. diffusers is imported only when one of its models is used."""
