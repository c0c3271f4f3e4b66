from hybridlink.model.links.paper import HybridLink, offset_signs  # noqa: F401
