"""Tables and figures. What users typed stays text in all of them."""
