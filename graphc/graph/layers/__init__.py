"""Objects that own variables: finding, naming and copying what they hold."""
