"""The back ends, which plan and run kernels. They share `common`, and never import each other."""
