"""Where the package meets Ray and the user's training code."""
