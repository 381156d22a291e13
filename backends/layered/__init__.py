"""Any network on a device, by automatic differentiation."""
