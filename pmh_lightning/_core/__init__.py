"""Small pieces that every layer needs: seeds, stored files, Trainers and the modes of torch."""
