"""Networks, and the interchangeable backends that bound and train them."""
