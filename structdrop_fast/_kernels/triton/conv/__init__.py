"""The masked convolution and its gradients."""
