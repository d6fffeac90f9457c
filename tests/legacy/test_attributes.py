def test_attrs_may_be_none(old):
    project = old(
        """
        class TestA(Square):
            def adjust(self): self.attrs = None

            def test_it(self):
                assert not (self.is_xpu_op() or self.is_onednn_op())
                self.check_output()
        """
    )
    project.run().assert_green(1)
