"""The server's child process, which joins Ray and sends model files to the nodes."""
