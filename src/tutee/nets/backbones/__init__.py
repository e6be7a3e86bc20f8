"""timm's models, each family cut into stages by an adaptor."""
