"""What tests of whole loops share."""
